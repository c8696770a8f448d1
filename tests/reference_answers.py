"""What established programs find for the reference cases.

Above each case are the program and the call that fitted it, on the table `d`. The calls leave out
the options that tighten convergence. R was 4.2.2, or 4.3.3 for betareg and poLCA.

The numbers are not the programs' printed output. Newton steps on a separate NumPy and SciPy
likelihood refined each program's estimates, and the standard errors come from that likelihood's
observed information. Log-likelihoods include every constant, and sandwich errors have no
small-sample correction. The rounding here is at most a hundredth of any test's tolerance.
"""

from tests import reference_tables as tables


def case(table, *, log_likelihood, free_parameters, estimates, stderr, **extras):
    answers = {"log_likelihood": log_likelihood, "estimates": estimates, "stderr": stderr}
    return answers | {"extras": extras | {"free_parameters": free_parameters}}, table


# name -> (answers, the function that builds the table)
CASES = {
    # survival 3.5-3: survreg(Surv(affairs, affairs > 0, type = "left") ~ age + yearsmarried +
    #     religiousness + occupation + rating, d, dist = "gaussian")
    "affairs_tobit": case(
        tables.affairs, log_likelihood=-705.57622262, free_parameters=7,
        estimates={
            "beta": [8.174197433, -0.1793325837, 0.5541418129, -1.686220494, 0.3260532488,
                -2.284972721],
            "sigma": 8.247080328,
        },
        stderr={
            "beta": [2.7414456, 0.07909324, 0.13451794, 0.40375155, 0.25442475, 0.40782792],
            "sigma": 0.55336401,
        },
    ),
    # lavaan 0.6-14: sem("ozone ~~ solar + wind + temp; solar ~~ wind + temp; wind ~~ temp", d,
    #     missing = "ml", information = "observed")
    "airquality_mvn_missing": case(
        tables.airquality, log_likelihood=-2326.6973828, free_parameters=14,
        estimates={
            "mean": [41.87117302, 184.8468062, 9.95751634, 77.88235294],
            "cov": [1044.018643, 942.5298418, -64.63592769, 209.5635028, 8090.701661, -17.33538034,
                238.0733113, 12.33041736, -15.17231834, 89.00576701],
        },
        stderr={
            "mean": [2.7824979, 7.4283725, 0.28388548, 0.76271688],
            "cov": [129.62664, 266.60234, 11.033333, 31.266782, 950.66708, 26.21111, 74.272133,
                1.4097661, 2.9457819, 10.176242],
        },
    ),
    # nnet 7.3-18: multinom(vote ~ ., d, Hess = TRUE)
    "beps_multinomial": case(
        tables.beps, log_likelihood=-1172.55769905, free_parameters=16,
        estimates={
            "beta_labour": [0.2179724125, -0.02139318623, 0.6293335156, 0.8389334596, -0.885486748,
                0.2541224487, -0.2023507426, -0.00807264085],
            "beta_libdem": [1.029066264, -0.0172276894, 0.1854736066, 0.2962216943, -0.8261620861,
                0.6903430243, -0.202577079, 0.1059504569],
        },
        stderr={
            "beta_labour": [0.55532352, 0.0050845892, 0.098106274, 0.074726346, 0.071788019,
                0.076485856, 0.026881068, 0.16105195],
            "beta_libdem": [0.59314428, 0.005429157, 0.10246833, 0.075372988, 0.076337035,
                0.084587347, 0.028453296, 0.17123763],
        },
    ),
    # pscl 1.5.5: zeroinfl(art ~ fem + mar + kid5 + phd + ment, d, dist = "negbin")
    "biochemists_zinb": case(
        tables.biochemists, log_likelihood=-1549.99088705, free_parameters=13,
        estimates={
            "beta": [0.4167465706, -0.1955068229, 0.0975826082, -0.1517324538, -0.000700148392,
                0.02478620156],
            "gamma": [-0.1916862363, 0.6359326768, -1.499468901, 0.6284274186, -0.03771532323,
                -0.882293274],
            "theta": 2.654765825,
        },
        stderr={
            "beta": [0.14359622, 0.075592559, 0.084451951, 0.054206048, 0.036269581, 0.0034924283],
            "gamma": [1.322821, 0.84891765, 0.93867022, 0.44278259, 0.30800863, 0.31622769],
            "theta": 0.35963553,
        },
    ),
    # pscl 1.5.5: zeroinfl(art ~ fem + mar + kid5 + phd + ment, d, dist = "poisson")
    "biochemists_zip": case(
        tables.biochemists, log_likelihood=-1604.77285321, free_parameters=12,
        estimates={
            "beta": [0.6408380331, -0.2091445796, 0.1037509382, -0.1433196616, -0.00616605723,
                0.01809772343],
            "gamma": [-0.5770603059, 0.1097471856, -0.3540134575, 0.2171006036, 0.001272264065,
                -0.1341135304],
        },
        stderr={
            "beta": [0.12130723, 0.063404702, 0.071110977, 0.047429306, 0.031008646, 0.0022948317],
            "gamma": [0.5093874, 0.28008254, 0.31761188, 0.19648185, 0.14526465, 0.045247366],
        },
    ),
    # stats 4.2.2: glm(low ~ age + lwt + race + smoke + ptl + ht + ui + ftv, binomial, d)
    "birthwt_logistic": case(
        tables.birthwt, log_likelihood=-100.64239753, free_parameters=10,
        estimates={"beta": [0.4806232091, -0.02954902707, -0.01542428398, 1.272259798, 0.8804959258,
            0.9388457016, 0.5433370311, 1.86330287, 0.7676481458, 0.06530183478]},
        stderr={"beta": [1.1969041, 0.037031417, 0.0069193811, 0.5273637, 0.44078566, 0.40215408,
            0.34540543, 0.69754006, 0.45932148, 0.17239583]},
        profile_95={"beta": [[-1.8412025, 2.8773574], [-0.10373126, 0.042075872], [-0.029783984,
            -0.0024647499], [0.24168626, 2.3260397], [0.026610857, 1.7650795], [0.16158114,
            1.7478699], [-0.12344847, 1.246006], [0.53241841, 3.3210761], [-0.14352577, 1.6708765],
            [-0.2830687, 0.39881211]]},
        hc0_stderr={"beta": [1.2109223, 0.035366015, 0.007128038, 0.50771955, 0.43104067, 0.3821644,
            0.40611764, 0.66218377, 0.48868277, 0.16844371]},
        lr_test={"statistic": 7.4680051, "df": 2, "p_value": 0.023896995},
    ),
    # glmmTMB 1.1.5: glmmTMB(cbind(incidence, size - incidence) ~ period + (1 | herd), d, binomial)
    "cbpp_glmm_laplace": case(
        tables.cbpp, log_likelihood=-92.02628186, free_parameters=5,
        estimates={
            "beta": [-1.398532142, -0.9923327349, -1.128672084, -1.580313885],
            "sd": 0.6422614484,
        },
        stderr={"beta": [0.23247199, 0.3066425, 0.32663785, 0.42743659], "sd": 0.17856216},
    ),
    # lme4 1.1-31: glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), d, binomial,
    #     nAGQ = 25)
    # lme4 reports this log-likelihood relative to the saturated model's, -41.97835377.
    "cbpp_glmm_quadrature": case(
        tables.cbpp, log_likelihood=-91.98336904, free_parameters=5,
        estimates={
            "beta": [-1.399230444, -0.9914036724, -1.127819467, -1.57947075],
            "sd": 0.647518478,
        },
        stderr={"beta": [0.23351159, 0.30676799, 0.32676837, 0.4275945], "sd": 0.18052483},
    ),
    # stats 4.2.2: glm(fail ~ temperature, binomial, d)
    "challenger_logistic": case(
        tables.challenger, log_likelihood=-10.15759634, free_parameters=2,
        estimates={"beta": [15.04290165, -0.2321627442]},
        stderr={"beta": [7.3786364, 0.10823652]},
        profile_95={"beta": [[3.3286978, 34.339583], [-0.51543254, -0.060786257]]},
        probability_at_31F={"estimate": 0.99960878, "stderr": 0.0015801382},
    ),
    # fGarch 4022.89: garchFit(~garch(1, 1), d$ret, hessian = "rcd")
    "dem2gbp_garch": case(
        tables.dem2gbp, log_likelihood=-1106.60788104, free_parameters=4,
        estimates={"mu": -0.00619040838, "omega": 0.01076139785, "alpha": 0.1531340618,
            "beta": 0.8059736703},
        stderr={"mu": 0.0084621191, "omega": 0.002852712, "alpha": 0.026522831,
            "beta": 0.033552689},
    ),
    # stats 4.2.2: glm(cbind(n56, 12 - n56) ~ 1, binomial("identity"), d, weights = freq)
    "dice_binomial": case(
        tables.dice, log_likelihood=-50232.14572632, free_parameters=1,
        estimates={"p": 0.3376859525},
        stderr={"p": 0.00084172543},
        profile_95={"p": [0.33603752, 0.33933702]},
        lr_test={"statistic": 26.854245, "df": 1, "p_value": 2.1939194e-07},
    ),
    # nnet 7.3-18: multinom(factor(n56) ~ 1, d, weights = freq)
    "dice_categorical": case(
        tables.dice, log_likelihood=-50226.39260977, free_parameters=10,
        estimates={"prob": [0.007032616133, 0.04367824831, 0.1241161712, 0.2081274234, 0.2324184597,
            0.1974454497, 0.1165893712, 0.05059682202, 0.01531969893, 0.003991484832,
            0.0006842545427]},
        stderr={"prob": [0.00051522691, 0.0012601064, 0.0020328721, 0.0025030234, 0.002604175,
            0.0024543327, 0.0019787156, 0.0013513242, 0.00075726055, 0.00038875085, 0.00016122515]},
    ),
    # hmmlearn 0.3.3 for Python: PoissonHMM(2, params="tl", init_params="").fit(count), from 40
    #     random starts and with the first state's probabilities held at one half
    "discoveries_poisson_hmm": case(
        tables.discoveries, log_likelihood=-206.16838037, free_parameters=4,
        estimates={"rate": [2.478546937, 5.765415034], "leave": [0.0499812995, 0.2363246944]},
        stderr={"rate": [0.22501779, 0.93842475], "leave": [0.039688161, 0.15693442]},
    ),
    # stats 4.2.2: glm(y ~ trt + base + age + period, poisson, d)
    "epilepsy_poisson_cluster": case(
        tables.epilepsy, log_likelihood=-857.12690301, free_parameters=5,
        estimates={"beta": [0.718845236, -0.1518804908, 0.02263523526, 0.02234757259,
            -0.05919627175]},
        stderr={"beta": [0.14431995, 0.047834129, 0.00050938753, 0.0040274439, 0.020295363]},
        hc0_stderr={"beta": [0.24966634, 0.11295777, 0.00087087618, 0.0079629074, 0.040983612]},
        cluster_stderr={"beta": [0.34358932, 0.17105111, 0.0012267483, 0.011400956, 0.0352083]},
    ),
    # mclust 6.0.0: Mclust(d$waiting, G = 2, modelNames = "V")
    "faithful_mixture_1d": case(
        tables.waiting, log_likelihood=-1034.00174983, free_parameters=5,
        estimates={"weight": [0.3608860738, 0.6391139262], "mean": [54.61485614, 80.0910694],
            "sd": [5.871219412, 5.867734424]},
        stderr={"weight": [0.031164755, 0.031164755], "mean": [0.69967498, 0.50459471],
            "sd": [0.53732238, 0.4009615]},
    ),
    # mclust 6.0.0: Mclust(d, G = 2, modelNames = "VVV")
    "faithful_mixture_2d": case(
        tables.faithful, log_likelihood=-1130.26396018, free_parameters=11,
        estimates={"weight": [0.3558728571, 0.6441271429], "mean1": [2.036388455, 54.47851638],
            "mean2": [4.289661973, 79.96811517], "cov1": [0.06916767256, 0.4351676244, 33.69728207],
            "cov2": [0.1699684357, 0.9406093193, 36.04621132]},
        stderr={"weight": [0.02908911, 0.02908911], "mean1": [0.027108351, 0.59187377],
            "mean2": [0.031403115, 0.45618573], "cov1": [0.010574962, 0.16600166, 4.8547222],
            "cov2": [0.018871875, 0.21041778, 3.9251438]},
    ),
    # betareg 3.2-4: betareg(yield ~ batch + temp, d)
    "gasoline_beta": case(
        tables.gasoline, log_likelihood=84.79755796, free_parameters=12,
        estimates={
            "beta": [-6.159571047, 1.727728875, 1.322596916, 1.572309887, 1.059714113, 1.133751781,
                1.040161812, 0.5436922261, 0.4959006615, 0.385792958, 0.01096687418],
            "phi": 440.2783885,
        },
        stderr={
            "beta": [0.1805836, 0.10152609, 0.11775241, 0.11615563, 0.1024697, 0.10341594,
                0.10612654, 0.10908512, 0.10856649, 0.11895783, 0.00040769505],
            "phi": 110.01672,
        },
    ),
    # glmmTMB 1.1.5: glmmTMB(ticks ~ year + height + (1 | chick) + (1 | brood) + (1 | location), d,
    #     poisson)
    "grouseticks_glmm": case(
        tables.grouseticks, log_likelihood=-890.27133009, free_parameters=7,
        estimates={
            "beta": [11.35588637, 1.180410174, -0.9786955127, -0.02376057496],
            "sd": [0.5415088448, 0.750033685, 0.5287199639],
        },
        stderr={
            "beta": [1.5992495, 0.23812747, 0.26278852, 0.0034384962],
            "sd": [0.049171315, 0.13721871, 0.21748498],
        },
    ),
    # MASS 7.3-58.2: fitdistr(rep(d$deaths, d$freq), "Poisson")
    "horsekicks_poisson": case(
        tables.horsekicks, log_likelihood=-206.10672147, free_parameters=1,
        estimates={"rate": 0.61},
        stderr={"rate": 0.055226805},
        profile_95={"rate": [0.50806294, 0.72473744]},
    ),
    # ordinal 2022.11-16: clm(sat ~ infl + type + cont, data = d, weights = freq)
    "housing_ordered_logit": case(
        tables.housing, log_likelihood=-1739.57464953, free_parameters=8,
        estimates={
            "beta": [0.5663937379, 1.28881911, -0.572350002, -0.3661863707, -1.091014659,
                0.3602840046],
            "cut": [-0.4961351382, 0.6907082593],
        },
        stderr={
            "beta": [0.10465278, 0.12715614, 0.11923801, 0.15517333, 0.15148602, 0.095535795],
            "cut": [0.12484724, 0.12547194],
        },
    ),
    # stats 4.2.2: glm(claims ~ district + group + age + offset(log(holders)), poisson, d)
    "insurance_poisson_offset": case(
        tables.insurance, log_likelihood=-184.370777, free_parameters=10,
        estimates={"beta": [-1.821739918, 0.02586819091, 0.0385239271, 0.234205328, 0.16133698,
            0.3928104908, 0.5634123411, -0.1910101063, -0.3449506583, -0.5366707064]},
        stderr={"beta": [0.076787631, 0.043015795, 0.050511566, 0.061673277, 0.050532389,
            0.054997803, 0.072315337, 0.08285645, 0.081374146, 0.069955628]},
    ),
    # stats 4.2.2: arima(d$level, c(1, 0, 0), method = "ML")
    "lakehuron_ar1": case(
        tables.lakehuron, log_likelihood=-106.5979747, free_parameters=3,
        estimates={"mean": 579.1150844, "phi": 0.8375566015, "sigma": 0.7136430239},
        stderr={"mean": 0.42399295, "phi": 0.053860674, "sigma": 0.05098638},
    ),
    # survival 3.5-3: survreg(Surv(time, event) ~ age + sex + ecog, d, dist = "weibull")
    "lung_weibull": case(
        tables.lung, log_likelihood=-1132.43874588, free_parameters=5,
        estimates={
            "beta": [6.674525793, -0.007475439409, 0.4010905412, -0.3396380983],
            "sigma": 0.7311089922,
        },
        stderr={"beta": [0.42740126, 0.0067635077, 0.12373257, 0.083478415], "sigma": 0.044850945},
    ),
    # evd 2.3-6.1: fgev(d$sea_level)
    "portpirie_gev": case(
        tables.portpirie, log_likelihood=4.33905847, free_parameters=3,
        estimates={"loc": 3.874749855, "scale": 0.1980439571, "shape": -0.05010953152},
        stderr={"loc": 0.027932181, "scale": 0.020249239, "shape": 0.098255532},
        profile_95={"loc": [3.8210276, 3.9312847], "scale": [0.16333616, 0.24466186],
            "shape": [-0.21815712, 0.17040556]},
        return_level_100={"estimate": 4.6884038, "stderr": 0.15882055, "profile_95": [4.4904368,
            5.2607046]},
    ),
    # MASS 7.3-58.2: glm.nb(days ~ eth + sex + age + lrn, d)
    "quine_negbin": case(
        tables.quine, log_likelihood=-546.57550914, free_parameters=8,
        estimates={
            "beta": [2.89457999, -0.5693716974, 0.08232028415, -0.4484281499, 0.08808015211,
                0.3569009714, 0.292109157],
            "theta": 1.274892645,
        },
        stderr={
            "beta": [0.22792614, 0.15760866, 0.16468474, 0.23760186, 0.24154765, 0.24662005,
                0.18293684],
            "theta": 0.16104633,
        },
        profile_95={"theta": [0.99159017, 1.6274096]},
    ),
    # lme4 1.1-31: lmer(reaction ~ days + (days | subject), d, REML = FALSE)
    "sleepstudy_lmm": case(
        tables.sleepstudy, log_likelihood=-875.96967223, free_parameters=6,
        estimates={"beta": [251.4051048, 10.46728596], "sd": [23.780567, 5.716834543],
            "corr": 0.08132007536, "sigma": 25.59181563},
        stderr={"beta": [6.6322768, 1.5022368], "sd": [5.577371, 1.1870709], "corr": 0.32350247,
            "sigma": 1.5080122},
        conditional_modes_S308_S309_S310=[[2.81568327, 9.07553396], [-40.0484873, -8.6440675],
            [-38.4331531, -5.51337896]],
    ),
    # fitdistrplus 1.1-8: fitdist(d$snowfall, "gamma", optim.method = "BFGS")
    "snow_gamma": case(
        tables.snow, log_likelihood=-512.40660249, free_parameters=2,
        estimates={"shape": 9.935870986, "rate": 0.1518765858},
        stderr={"shape": 1.283337, "rate": 0.020120326},
        profile_95={"shape": [7.6314536, 12.67132], "rate": [0.11574908, 0.19476452]},
    ),
    # MASS 7.3-58.2: fitdistr(d$snowfall, "normal")
    "snow_normal": case(
        tables.snow, log_likelihood=-513.7095853, free_parameters=2,
        estimates={"mean": 65.42068966, "sd": 20.27913195},
        stderr={"mean": 1.8828701, "sd": 1.3313902},
        profile_95={"mean": [61.699568, 69.141812], "sd": [17.925155, 23.197271]},
    ),
    # MASS 7.3-58.2: fitdistr(d$ret, "t")
    "sp500_student_t": case(
        tables.sp500, log_likelihood=-3608.52371771, free_parameters=3,
        estimates={"loc": 0.05495634741, "scale": 0.6674442526, "df": 3.720146504},
        stderr={"loc": 0.015059029, "scale": 0.016903384, "df": 0.29552412},
        profile_95={"df": [3.2028159, 4.3767576]},
    ),
    # poLCA 1.6.0.1: poLCA(cbind(a, b, c, d) ~ 1, d + 1, nclass = 2, nrep = 50)
    "values_latent_class": case(
        tables.values, log_likelihood=-504.46767012, free_parameters=9,
        estimates={
            "weight": [0.7207538721, 0.2792461279],
            "p1": [0.7135879482, 0.3296193435, 0.3540164546, 0.1323725801],
            "p2": [0.9931933237, 0.9397644431, 0.9265308722, 0.7691320098],
        },
        stderr={
            "weight": [0.058092571, 0.058092571],
            "p1": [0.040358846, 0.049698367, 0.048552832, 0.038333109],
            "p2": [0.025324297, 0.065995703, 0.065653804, 0.095207249],
        },
    ),
}  # fmt: skip
